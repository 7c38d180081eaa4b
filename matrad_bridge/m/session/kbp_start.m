function versions = kbp_start(root)
% Add matRad to the path, disable its GUI and ensure an optimiser. Return the versions.
crash_dumps_octave_core(false);
addpath(root);
config = matRad_rc(false);
config.disableGUI = true;
config.logLevel = 3;  % the lines that show progress
config.defaults.propOpt.maxIter = 2000;

% matRad links ipopt.mex beside the build for this Octave. Use a copy, so that its directory is not modified.
builds = glob(fullfile(root, 'thirdParty', 'IPOPT', ['ipopt.mexoct' strrep(version(), '.', '') '*']));
if ~isempty(builds)
    directory = fullfile(getenv('TMPDIR'), 'ipopt');
    mkdir(directory);
    for i = 1:numel(builds)
        [~, name, extension] = fileparts(builds{i});
        fileId = fopen(fullfile(directory, [name extension]), 'w');
        fwrite(fileId, fileread(builds{i}));
        fclose(fileId);
    end
    addpath(directory);
end
versions = struct('octave', version(), 'matrad', matRad_version(), 'optimizer', kbp_ensure_optimizer());
end
