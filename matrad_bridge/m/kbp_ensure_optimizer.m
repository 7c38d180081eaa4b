function name = kbp_ensure_optimizer()
% Add the bundled optimiser if matRad has none, and return the name of the one that it will use.
% Call it after matRad_rc. The name is 'IPOPT', 'fmincon' or 'matrad-kbp'.
directory = fullfile(fileparts(mfilename('fullpath')), 'optimizer');
if has_ipopt()
    name = 'IPOPT';
elseif has_real_fmincon(directory)
    name = 'fmincon';
else
    addpath(directory);
    name = 'matrad-kbp';
end
end

function isAvailable = has_ipopt()
try
    isAvailable = matRad_OptimizerIPOPT.isAvailable();
catch
    isAvailable = matRad_OptimizerIPOPT.IsAvailable();  % its name before matRad 3.2.1
end
end

function isAvailable = has_real_fmincon(directory)
% The fmincon of Octave's optim package is excluded: it stops far from the optimum.
isAvailable = ~exist('OCTAVE_VERSION', 'builtin') && exist('fmincon', 'file') ...
    && ~strcmp(fileparts(which('fmincon')), directory) && license('test', 'Optimization_Toolbox');
end
