function kbp_serve()
% Call the function that request.mat names, and write its result or its error to reply.mat.
directory = getenv('TMPDIR');
reply = struct('done', 1);
try
    request = load(fullfile(directory, 'request.mat'));
    if has_no_outputs(request.name)
        feval(request.name, request.args{:});
    else
        reply.value = feval(request.name, request.args{:});
    end
catch exception
    reply.error = exception.message;
    if ~isempty(exception.stack)
        reply.error = sprintf('%s (in %s)', strtrim(exception.message), exception.stack(1).name);
    end
end
save('-v6', fullfile(directory, 'reply.mat'), 'reply');
end

function result = has_no_outputs(name)
% Built-in functions do not declare their outputs, and are assumed to have one.
result = exist(name) == 2 && nargout(name) == 0;
end
