function [cst, pln, info, ct] = kbp_predictObjectives(ct, cst, pln, varargin)
% Predict starting objectives and beams, without a window.
%
%   [cst, pln, info] = kbp_predictObjectives(ct, cst, pln)
%   [cst, pln, info, ct] = kbp_predictObjectives(ct, cst, [], 'prescription', '78/39')
%
% info holds what "kbp predict --json" prints. The fourth output is ct with the protocol's densities;
% without it, matRad converts the Hounsfield units itself.
%
% Options: 'site', 'model', 'protocol', 'prescription', 'density', 'beamlet_mm', 'grid_mm', 'arc_step_deg',
% 'goals' (a CSV file), 'targets' (as in struct('PTV_56', 56) or 'PTV 1=50; PTV 2=50'),
% 'mapping' (as in struct('ptv', 'PTV_68')) and 'values' (as in struct('bladder', 0.5)).
if nargin < 3
    pln = [];
end
[pushed, info] = run_script_action('predict', ct, cst, pln, varargin, nargout >= 4);
[ct, cst, pln] = deal(pushed.ct, pushed.cst, pushed.pln);
end
