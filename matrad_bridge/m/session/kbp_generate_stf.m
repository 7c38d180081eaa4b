function positions = kbp_generate_stf(ct, cst, pln)
% Store a patient and generate the steering information. Return each beam's beamlet centres (x, z) in its beam's-eye view.
global kbp
kbp = struct('ct', ct, 'cst', {cst}, 'pln', pln, 'dij', []);
kbp.stf = matRad_generateStf(ct, cst, pln);
positions = arrayfun(@(beam) vertcat(beam.ray.rayPos_bev)(:, [1 3]), kbp.stf, 'UniformOutput', false);
end
