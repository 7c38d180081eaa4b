function [x, f, flag, info] = fmincon(fun, x, A, b, Aeq, beq, lb, ub, nonlcon, options)
% matrad-kbp's optimiser, under the name by which matRad calls it.
%
% Minimise [f, gradient] = fun(x) within lb and ub, with A*x <= b, Aeq*x = beq, and c <= 0 and ceq = 0 for
% [c, ceq, cGradients, ceqGradients] = nonlcon(x). Bounds are enforced exactly by a limited-memory quasi-Newton
% method. The other constraints enter an augmented Lagrangian, and are met within 2e-4 in their own unit.
%
% flag is 1 at an optimum, 0 at the iteration limit, and -2 if a constraint is not met.
% Options: MaxIterations (per multiplier update), MaxFunctionEvaluations (in total), Display.
TOLERANCE = 2e-4;
MAX_OUTER_ITERATIONS = 30;

n = numel(x);
if isempty(lb), lb = -inf(n, 1); end
if isempty(ub), ub = inf(n, 1); end
if isempty(A), A = zeros(0, n); end
if isempty(Aeq), Aeq = zeros(0, n); end
x = min(max(x(:), lb(:)), ub(:));
constraints = @(x) evaluate_constraints(x, A, b(:), Aeq, beq(:), nonlcon);
state = struct('lb', lb(:), 'ub', ub(:), 'S', zeros(n, 0), 'Y', zeros(n, 0), 'theta', [], ...
    'iterations', 0, 'evaluations', 0, ...
    'maxIterations', get_option(options, 'MaxIterations', 2000), ...
    'maxEvaluations', get_option(options, 'MaxFunctionEvaluations', 10000), ...
    'verbose', strncmp(get_option(options, 'Display', 'off'), 'iter', 4));

[c, ~, isEquality] = constraints(x);
violation = 0;
if isempty(c)
    [x, f, converged, state] = bounded_lbfgs(fun, x, state);
else
    [f, ~] = fun(x);
    multipliers = zeros(size(c));
    rho = max(abs(f), 1e-6) / max(1, sum(compute_violations(c, isEquality) .^ 2));
    violations = inf(1, 3);
    for k = 1:MAX_OUTER_ITERATIONS
        merit = @(x) evaluate_lagrangian(x, fun, constraints, multipliers, rho);
        [x, ~, converged, state] = bounded_lbfgs(merit, x, state);
        [f, ~] = fun(x);
        c = constraints(x);
        multipliers = update_multipliers(multipliers, rho, c, isEquality);
        violation = max(compute_violations(c, isEquality));
        converged = converged && abs(multipliers)' * abs(c) <= 1e-3 * abs(f) + 1e-9;
        isStalled = k > 8 && violation > TOLERANCE && violation > 0.99 * violations(end - 2);
        if (converged && violation <= TOLERANCE) || isStalled || state.evaluations >= state.maxEvaluations
            break
        end
        if violation > max(TOLERANCE, 0.25 * violations(end))
            rho = 5 * rho;
        end
        violations(end + 1) = violation; %#ok<AGROW>
    end
end

if ~(violation <= TOLERANCE)
    flag = -2;
    message = sprintf('A constraint is not met: it is off by %.3g. The constraints may conflict.', violation);
elseif converged
    flag = 1;
    message = sprintf('Converged after %d iterations.', state.iterations);
else
    flag = 0;
    message = sprintf('Not converged after %d iterations.', state.iterations);
end
if flag < 1
    warning('kbp:optimizer', '%s', message);
end
info = struct('message', message, 'iterations', state.iterations, 'funcCount', state.evaluations, ...
    'constrviolation', violation, 'algorithm', 'matrad-kbp');
end

function value = get_option(options, name, value)
% Return options.(name), or the default value if it is not set.
if isfield(options, name)
    value = options.(name);
end
end

function [c, gradients, isEquality] = evaluate_constraints(x, A, b, Aeq, beq, nonlcon)
[c, ceq, cGradients, ceqGradients] = deal([]);
if ~isempty(nonlcon)
    [c, ceq, cGradients, ceqGradients] = nonlcon(x);
end
n = numel(x);
gradients = [A', reshape(cGradients, n, numel(c)), Aeq', reshape(ceqGradients, n, numel(ceq))];
isEquality = [false(numel(b) + numel(c), 1); true(numel(beq) + numel(ceq), 1)];
c = [A * x - b; c(:); Aeq * x - beq; ceq(:)];
end

function violations = compute_violations(c, isEquality)
% Return the violation of each constraint, or 0 where it is met.
violations = abs(c) .* (isEquality | c > 0);
end

function multipliers = update_multipliers(multipliers, rho, c, isEquality)
multipliers = multipliers + rho * c;
multipliers(~isEquality & multipliers < 0) = 0;
end

function [value, gradient] = evaluate_lagrangian(x, fun, constraints, multipliers, rho)
[value, gradient] = fun(x);
[c, gradients, isEquality] = constraints(x);
updated = update_multipliers(multipliers, rho, c, isEquality);
value = value + (updated' * updated - multipliers' * multipliers) / (2 * rho);
gradient = gradient(:) + gradients * updated;
end
