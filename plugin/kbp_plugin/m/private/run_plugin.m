function [reply, info] = run_plugin(payload, request)
% Run kbp_plugin.cli.exchange on the variables in payload. reply and info are empty if it wrote none.
if isempty(getenv('KBP_PYTHON'))
    error('kbp:setup', 'KBP_PYTHON is not set. In a terminal, run "kbp install-button", then restart this program.');
end
directory = create_directory_name();
create_private_directory(directory);
cleanup = onCleanup(@() remove_directory(directory));

save(fullfile(directory, 'case.mat'), '-struct', 'payload', '-v7');
file_id = fopen(fullfile(directory, 'request.json'), 'w');
fwrite(file_id, unicode2native(jsonencode(request), 'UTF-8'));
fclose(file_id);

% Pass paths in environment variables, so that the shell does not interpret quotes or spaces.
setenv('KBP_EXCHANGE', directory);
if ispc()
    command = '"%KBP_PYTHON%" -P -m kbp_plugin.cli.exchange 2>&1';
elseif is_octave()
    command = '"$KBP_PYTHON" -P -m kbp_plugin.cli.exchange 2>&1';
else
    % MATLAB's own libraries clash with Qt's. It captures stderr itself, and its shell may be a csh without 2>&1.
    command = 'env -u LD_LIBRARY_PATH "$KBP_PYTHON" -P -m kbp_plugin.cli.exchange';
end
[status, output] = system(command);
if exist(fullfile(directory, 'error.txt'), 'file')
    error('kbp:input', '%s', read_text(fullfile(directory, 'error.txt')));
elseif status ~= 0
    error('kbp:run', 'The plugin failed. Run "kbp doctor". Its output: %s', output(max(1, end - 600):end));
end

[reply, info] = deal([]);
if exist(fullfile(directory, 'info.json'), 'file')
    info = jsondecode(read_text(fullfile(directory, 'info.json')));
end
if exist(fullfile(directory, 'reply.mat'), 'file')
    reply = load(fullfile(directory, 'reply.mat'));
end
end

function text = read_text(path)
file_id = fopen(path, 'r');
text = native2unicode(fread(file_id, Inf, '*uint8')', 'UTF-8');
fclose(file_id);
end

function directory = create_directory_name()
% The PID lets the next exchange remove the directory if this process is killed.
if is_octave()
    pid = getpid();
else
    pid = feature('getpid');
end
[parent, name] = fileparts(tempname());
directory = fullfile(parent, sprintf('kbp-exchange-%d-%s', pid, name));
end

function create_private_directory(directory)
% Other users of the computer must not see the patient.
if is_octave()
    previous_mask = umask(77);
    mkdir(directory);
    umask(previous_mask);
else
    mkdir(directory);
    if isunix()
        fileattrib(directory, '-x', 'g');
        fileattrib(directory, '-x', 'o');
    end
end
end

function remove_directory(directory)
if is_octave()
    confirm_recursive_rmdir(false, 'local');
end
[~] = rmdir(directory, 's');
end

function result = is_octave()
result = exist('OCTAVE_VERSION', 'builtin') > 0;
end
