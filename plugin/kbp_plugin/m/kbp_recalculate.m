function resultGUI = kbp_recalculate(ct, cst, pln, resultGUI, stf)
% Calculate the collapsed-cone dose of photon beamlet weights, such as those that matRad optimised.
%
%   resultGUI = kbp_recalculate(ct, cst, pln, resultGUI, stf)
%   resultGUI = kbp_recalculate(ct, cst, pln, w)
%
% It uses the beams, machine, densities and dose grid that matRad would use, and does not normalise.
% Without stf, that is generated from pln. The result has physicalDose (one fraction's) and w.
% The dose that was given is kept as physicalDose_previous; other cubes, such as each beam's, are dropped.
if ~exist('matRad_generateStf', 'file')
    error('kbp:setup', 'matRad is not on the path. Go to its directory and run matRad_rc first.');
end
previous = resultGUI;
if isnumeric(previous)
    previous = struct('w', previous);
elseif ~isfield(previous, 'w')
    error('kbp:input', 'resultGUI has no beamlet weights w. A deliverable plan or an imported dose has none.');
end
if ~strcmp(pln.radiationMode, 'photons')
    error('kbp:input', 'Invalid pln.radiationMode ''%s'': expected ''photons''.', pln.radiationMode);
end
if nargin < 5 || isempty(stf)
    stf = matRad_generateStf(ct, cst, pln);
end
if numel(previous.w) ~= sum([stf.totalNumOfBixels])
    error('kbp:input', 'There are %d weights for %d beamlets. Give the pln and stf that the weights were made for.', ...
        numel(previous.w), sum([stf.totalNumOfBixels]));
end
if ~all(arrayfun(@(beam) isnumeric(beam.bixelWidth), stf))
    error('kbp:input', 'Invalid stf.bixelWidth: expected a width in mm. Field-based plans are not recalculated.');
end

config = MatRad_Config.instance();
settings = config.defaults.propDoseCalc;
if isfield(pln, 'propDoseCalc')
    for name = {'useGivenEqDensityCube', 'ignoreOutsideDensities', 'doseGrid'}
        if any(strcmp(fieldnames(pln.propDoseCalc), name{1}))
            settings.(name{1}) = pln.propDoseCalc.(name{1});
        end
    end
end
ct = matRad_getWorldAxes(ct);
if ~(settings.useGivenEqDensityCube && isfield(ct, 'cube'))
    ct = matRad_calcWaterEqD(ct, 'photons');
end
payload.is_contoured = false(ct.cubeDim);
for row = 1:size(cst, 1)
    payload.is_contoured(cst{row, 4}{1}) = true;
end
payload.density = single(ct.cube{1});
if settings.ignoreOutsideDensities
    payload.density(~payload.is_contoured) = 0;
end
payload.axes_mm = {ct.x, ct.y, ct.z};
resolution = settings.doseGrid.resolution;
payload.grid_mm = min([resolution.x, resolution.y, resolution.z]);
payload.beams = arrayfun(@describe_beam, stf, 'UniformOutput', false);
payload.w = double(previous.w(:));
request = struct('action', 'recalculate', 'machine', find_machine_file(config, stf(1).machine));
reply = run_plugin(payload, request);

resultGUI = struct('physicalDose', reply.physicalDose, 'w', previous.w);
if isfield(previous, 'physicalDose')
    resultGUI.physicalDose_previous = previous.physicalDose;
end
if isfield(previous, 'wUnsequenced')
    resultGUI.wUnsequenced = previous.wUnsequenced;
end
end

function description = describe_beam(beam)
positions = vertcat(beam.ray.rayPos_bev);
description = struct('gantry_deg', beam.gantryAngle, 'couch_deg', beam.couchAngle, 'isocenter_mm', beam.isoCenter, ...
    'beamlet_mm', beam.bixelWidth, 'positions_mm', positions(:, [1 3]));
end

function path = find_machine_file(config, machine)
% Search the directories that matRad searches, in its order.
directories = [{fullfile(config.matRadSrcRoot, 'basedata')}, strcat(config.userfolders(:)', [filesep 'machines'])];
for directory = directories
    path = fullfile(directory{1}, ['photons_' machine '.mat']);
    if exist(path, 'file')
        return
    end
end
error('kbp:input', 'There is no machine file photons_%s.mat in matRad''s directories.', machine);
end
