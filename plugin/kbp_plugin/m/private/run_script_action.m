function [pushed, info] = run_script_action(action, ct, cst, pln, option_pairs, returns_ct)
% Run the action 'predict' or 'plan' without a window, and raise its warnings.
% Unless returns_ct is true, the result must be valid with the caller's own ct.
[pushed, info] = exchange_case(ct, cst, pln, struct('action', action, 'options', struct(option_pairs{:})));
if ~returns_ct
    has_other_density = strcmp(action, 'plan') && info.has_custom_density && ~pushed.same_density;
    if ~pushed.same_ct || has_other_density
        error('kbp:input', ['The plan needs another ct than the one given, as for uneven slices, water or ' ...
            'assigned densities. Take ct as the last output, after info.']);
    end
    pushed.pln.propDoseCalc.useGivenEqDensityCube = double(pushed.same_density);
end
if info.needs_review
    warning('kbp:review', 'This case needs review. %s', strjoin(info.review_reasons', ' '));
end
if isfield(pushed, 'resultGUI') && isfield(pushed.resultGUI, 'kbpNotice')
    warning('kbp:matradDose', '%s', pushed.resultGUI.kbpNotice);
end
for index = 1:numel(info.diagnostics)
    if strcmp(action, 'predict') && strcmp(info.diagnostics(index).code, 'pencil_beam_in_lung')
        warning('kbp:pencilBeam', '%s', info.diagnostics(index).message);
    end
end
if exist('matRad_OptimizerIPOPT', 'file')
    kbp_ensure_optimizer();
end
end
