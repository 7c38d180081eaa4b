function [resultGUI, cst, pln, info, ct] = kbp_plan(ct, cst, pln, varargin)
% Make a finished plan on the plugin's engine, and return it as matRad's own variables.
%
%   [resultGUI, cst, pln, info] = kbp_plan(ct, cst, pln)
%   [resultGUI, cst, pln, info, ct] = kbp_plan(ct, cst, [], 'prescription', '60/20')
%
% resultGUI.physicalDose is one fraction's dose, and resultGUI.w holds the weights of the beamlets of
% matRad_generateStf(ct, cst, pln). A deliverable plan has no w. info holds what "kbp plan --json" prints.
% The fifth output is ct with the protocol's densities.
%
% Options: those of kbp_predictObjectives, and those of "kbp plan" such as 'algorithm', 'machine', 'refine',
% 'deliverable' and 'technique'.
if nargin < 3
    pln = [];
end
[pushed, info] = run_script_action('plan', ct, cst, pln, varargin, nargout >= 5);
[resultGUI, ct, cst, pln] = deal(pushed.resultGUI, pushed.ct, pushed.cst, pushed.pln);
end
