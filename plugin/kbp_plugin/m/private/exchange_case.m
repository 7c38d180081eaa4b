function [pushed, info] = exchange_case(ct, cst, pln, request)
% Send a case to the plugin. pushed has the new ct, cst, pln and, for a plan, resultGUI.
% It is empty if the panel was closed without a push.
payload.ct = select_fields(ct, {'cubeHU', 'cube', 'hlut', 'cubeDim', 'resolution', 'x', 'y', 'z', 'numOfCtScen'});
if isfield(ct, 'dicomInfo')
    payload.ct.dicomInfo = select_fields(ct.dicomInfo, {'PatientPosition', 'ImagePositionPatient'});
end
payload.cst = convert_objects(cst(:, 1:min(6, end)));
if isstruct(pln)
    payload.pln = convert_objects(pln);
end
[pushed, info] = run_plugin(payload, request);
if isempty(pushed)
    return
end
pushed = select_fields(pushed, {'ct', 'cst', 'pln', 'resultGUI'});
pushed.same_ct = isfield(ct, 'cubeHU') && isequaln(ct.cubeHU, pushed.ct.cubeHU);
pushed.same_density = isfield(ct, 'cube') && isequaln(ct.cube, pushed.ct.cube);
if ~pushed.same_ct && isfield(ct, 'cubeIV')
    ct = rmfield(ct, 'cubeIV');
end
for name = setdiff(fieldnames(pushed.ct)', {'dicomInfo'})
    ct.(name{1}) = pushed.ct.(name{1});
end
pushed.ct = ct;
end

function value = select_fields(value, names)
value = rmfield(value, setdiff(fieldnames(value), names));
end

function value = convert_objects(value)
% A file cannot hold objects. Objectives become matRad's own structs; other objects are left out.
if isa(value, 'matRad_DoseOptimizationFunction')
    value = struct(value);
elseif iscell(value)
    value = cellfun(@convert_objects, value, 'UniformOutput', false);
elseif isstruct(value) && isscalar(value)
    for name = fieldnames(value)'
        if isobject(value.(name{1})) && ~isa(value.(name{1}), 'string')
            value = rmfield(value, name{1});
        else
            value.(name{1}) = convert_objects(value.(name{1}));
        end
    end
elseif isa(value, 'string')
    value = char(value);
end
end
