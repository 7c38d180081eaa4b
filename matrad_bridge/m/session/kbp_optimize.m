function result = kbp_optimize(cst, pln, initial_weights)
% Optimise cst's objectives with the stored dose influence. The dose is one fraction's, on the dose grid.
% Without initial_weights, matRad chooses its own start and solves the whole problem.
global kbp
dij = kbp.dij;
% Resize cst here, so that matRad skips its slow resampling of each beam's dose to the CT grid.
cst = matRad_resizeCstToGrid(matRad_setOverlapPriorities(cst), dij.ctGrid.x, dij.ctGrid.y, dij.ctGrid.z, ...
    dij.doseGrid.x, dij.doseGrid.y, dij.doseGrid.z);
dij.ctGrid = dij.doseGrid;
if nargin < 3
    plan = matRad_fluenceOptimization(dij, cst, pln);
else
    plan = optimize_screened(dij, cst, pln, initial_weights(:));
end

result = struct('w', plan.w, 'dose', plan.physicalDose, 'voxels', {cst(:, 4)}, 'failure_message', '');
if isfield(plan.info, 'exitflag')
    result.evaluations = plan.info.funcCount;
    if plan.info.exitflag < 1
        result.failure_message = plan.info.message;
    end
elseif ~any(plan.info.status == [0 1])  % solved, or solved to an acceptable level
    result.failure_message = sprintf('IPOPT ended with status %d.', plan.info.status);
end
result.value = compute_objective_value(cst, plan.physicalDose, pln.numOfFractions);
end

function plan = optimize_screened(dij, cst, pln, weights)
% Optimise without the voxels that are far below all their overdose objectives, and so add nothing to the value.
% If the result overdoses one of them, it is included and the optimisation continues.
MARGIN = 0.1;  % of the maximum dose
thresholds = cellfun(@get_overdose_threshold, cst(:, 6)) / pln.numOfFractions;
dose = dij.physicalDose{1} * weights;
is_included = cellfun(@(voxels) false(size(voxels{1})), cst(:, 4), 'UniformOutput', false);
is_complete = false;
while ~is_complete
    [screened_cst, screened_dij] = deal(cst, dij);
    is_used = zeros(size(dose));
    for i = find(~cellfun(@isempty, cst(:, 6)))'
        voxels = cst{i, 4}{1};
        is_included{i} = is_included{i} | dose(voxels) >= min(thresholds(i) - MARGIN * max(dose), max(dose(voxels)));
        screened_cst{i, 4} = {voxels(is_included{i})};
        is_used(voxels(is_included{i})) = 1;
        if ~all(is_included{i})  % an objective is a mean over its voxels
            for j = 1:numel(cst{i, 6})
                screened_cst{i, 6}{j}.penalty = cst{i, 6}{j}.penalty * mean(is_included{i});
            end
        end
    end
    screened_dij.physicalDose{1} = diag(is_used) * dij.physicalDose{1};
    plan = matRad_fluenceOptimization(screened_dij, screened_cst, pln, weights);
    weights = plan.w;
    dose = dij.physicalDose{1} * weights;
    is_complete = ~any(arrayfun(@(i) any(dose(cst{i, 4}{1}(~is_included{i})) > thresholds(i)), 1:size(cst, 1)));
end
plan.physicalDose = dose;
end

function threshold = get_overdose_threshold(objectives)
% Return the total dose below which a voxel does not affect objectives: -Inf unless all are overdose objectives.
threshold = inf;
for j = 1:numel(objectives)
    if ~strcmp(objectives{j}.className, 'DoseObjectives.matRad_SquaredOverdosing')
        threshold = -inf;
        return
    end
    threshold = min(threshold, objectives{j}.parameters{1});
end
end

function value = compute_objective_value(cst, dose, fractions)
% Evaluate cst's objectives on one fraction's dose. Not every optimiser reports this value.
value = 0;
for i = 1:size(cst, 1)
    for j = 1:numel(cst{i, 6})
        objective = matRad_DoseOptimizationFunction.createInstanceFromStruct(cst{i, 6}{j});
        if isa(objective, 'DoseObjectives.matRad_DoseObjective')
            objective = objective.setDoseParameters(objective.getDoseParameters() / fractions);
            value = value + objective.penalty * objective.computeDoseObjectiveFunction(dose(cst{i, 4}{1}));
        end
    end
end
end
