function options = optimoptions(~, varargin)
% Collect name-value pairs for the fmincon beside this file.
options = struct();
for i = 1:2:numel(varargin)
    options.(varargin{i}) = varargin{i + 1};
end
end
