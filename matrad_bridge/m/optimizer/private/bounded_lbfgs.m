function [x, f, converged, state] = bounded_lbfgs(fun, x, state)
% Minimise fun within state.lb and state.ub. state carries the curvature pairs and counts between calls.
% An evaluation costs two products with the dose influence matrix, so an expensive step selection pays off.
MAX_PAIRS = 60;
WINDOW = 20;       % converged when this many iterations reduce the value
TOLERANCE = 1e-4;  % by less than this fraction

[f, g] = fun(x);
g = g(:);
state.evaluations = state.evaluations + 1;
if ~all(isfinite([f; g]))
    error('kbp:optimizer', 'An objective or constraint is not a finite number at the starting point.');
end
history = f;
converged = false;
for k = 1:state.maxIterations
    if isempty(state.S)
        state.theta = norm(g) / (0.1 * max(norm(x), 1)) + realmin;
    end
    d = model_step(g, state.lb - x, state.ub - x, state.S, state.Y, state.theta);
    [xNew, fNew, gNew, count] = search_line(fun, x, f, g, d, state.lb, state.ub);
    state.evaluations = state.evaluations + count;
    if fNew >= f
        converged = isempty(state.S);  % steepest descent failed too
        [state.S, state.Y] = deal(zeros(numel(x), 0));
    else
        s = xNew - x;
        y = gNew - g;
        if s' * y > 1e-10 * norm(s) * norm(y)
            retained = max(1, size(state.S, 2) - MAX_PAIRS + 2):size(state.S, 2);
            state.S = [state.S(:, retained), s / norm(s)];
            state.Y = [state.Y(:, retained), y / norm(s)];
            state.theta = norm(y(s ~= 0)) / norm(s);
        end
        [x, f, g] = deal(xNew, fNew, gNew);
        history(end + 1) = f; %#ok<AGROW>
        converged = numel(history) > WINDOW ...
            && history(end - WINDOW) - f <= TOLERANCE * abs(f) + 1e-12 * abs(history(1));
    end
    state.iterations = state.iterations + 1;
    if state.verbose && mod(state.iterations, 20) == 0
        fprintf('Iteration %d: %.6g\n', state.iterations, f);
    end
    if converged || state.evaluations >= state.maxEvaluations
        break
    end
end
end

function [xBest, fBest, gBest, count] = search_line(fun, x, f, g, d, lb, ub)
% Find a step that meets the weak Wolfe conditions, or else return the lowest point evaluated.
[xBest, fBest, gBest] = deal(x, f, g);
slope = g' * d;
[low, high, t, count] = deal(0, inf, 1, 0);
while slope < 0 && count < 20
    xTrial = min(max(x + t * d, lb), ub);
    [fTrial, gTrial] = fun(xTrial);
    count = count + 1;
    isLower = fTrial < fBest && all(isfinite(gTrial));
    if isLower
        [xBest, fBest, gBest] = deal(xTrial, fTrial, gTrial(:));
    end
    if ~isLower || fTrial > f + 1e-4 * g' * (xTrial - x)
        high = t;
    elseif gBest' * (xTrial - x) < 0.9 * g' * (xTrial - x) && count < 6
        low = t;
    else
        return
    end
    if isinf(high)
        t = 3 * t;
    elseif low > 0 && count >= 6
        return
    elseif low > 0
        t = (low + high) / 2;
    else
        t = min(max(-slope * t ^ 2 / (2 * (fTrial - f - slope * t)), 0.1 * t), 0.5 * t);
    end
end
end
