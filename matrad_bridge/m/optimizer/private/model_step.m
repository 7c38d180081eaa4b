function best = model_step(g, low, high, S, Y, theta)
% Compute the step within low and high that minimises the limited-memory BFGS model of the function.
% Its Hessian is theta*I - W*inv(K)*W' (Byrd, Nocedal and Schnabel's compact form). A few active-set
% iterations identify the active bounds, and the feasible step with the lowest model value is returned.
best = min(max(-g / theta, low), high);
if isempty(S)
    return
end
% Old pairs are nearly linearly dependent. This is harmless, since each step's model value is checked.
ids = {'MATLAB:nearlySingularMatrix', 'MATLAB:singularMatrix'};
if exist('OCTAVE_VERSION', 'builtin')  % MATLAB's identifiers hold no hyphen
    ids = {'Octave:nearly-singular-matrix', 'Octave:singular-matrix'};
end
states = cellfun(@(id) warning('off', id), ids);
restore = onCleanup(@() warning(states));

W = [S, Y / theta];
SY = S' * Y / theta;
K = [S' * S, tril(SY, -1); tril(SY, -1)', -diag(diag(SY))];
g = g / theta;  % the model is divided by theta throughout
[L, U, P] = lu(K);
curvature = @(d, p) d' * d - p' * (U \ (L \ (P * p)));

best = best * min(1, -(g' * best) / max(curvature(best, W' * best), realmin));
bestValue = g' * best + curvature(best, W' * best) / 2;
free = ~((low == 0 & g > 0) | (high == 0 & g < 0));
d = zeros(size(g));
rows = W(free, :);
G = rows' * rows;
for k = 1:12
    d(free) = -g(free);
    target = W * ((K - G) \ (W' * d)) - g;
    d = min(max(target, low), high);
    value = g' * d + curvature(d, W' * d) / 2;
    if value < bestValue && g' * d < 0
        [best, bestValue] = deal(d, value);
    end
    inside = target > low & target < high;
    if isequal(inside, free)
        break
    end
    freed = W(inside & ~free, :);
    fixed = W(free & ~inside, :);
    G = G + freed' * freed - fixed' * fixed;
    free = inside;
end
end
