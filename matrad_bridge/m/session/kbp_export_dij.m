function counts = kbp_export_dij()
% Write the matrix to rows.bin (zero-based) and values.bin, column by column: it may be too large for a .mat file.
global kbp
matrix = kbp.dij.physicalDose{1};
rowFile = fopen(fullfile(getenv('TMPDIR'), 'rows.bin'), 'w');
valueFile = fopen(fullfile(getenv('TMPDIR'), 'values.bin'), 'w');
counts = zeros(size(matrix, 2), 1);
for j = 1:numel(counts)
    [voxels, ~, values] = find(matrix(:, j));
    counts(j) = numel(voxels);
    fwrite(rowFile, int32(voxels - 1), 'int32');
    fwrite(valueFile, single(values), 'single');
end
fclose(rowFile);
fclose(valueFile);
end
