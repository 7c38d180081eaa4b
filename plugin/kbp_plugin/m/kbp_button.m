function window = kbp_button(varargin)
% Add the plugin's buttons to matRad's window, which is opened if necessary.
% It takes the options of kbp_plan, such as 'model' and 'protocol'. After a push, the panel starts from
% the options of that push.
if ~exist('matRadGUI', 'file')
    add_matrad_to_path();
end
if ~exist('matRad_MainGUI', 'file')
    error('kbp:setup', 'This matRad is too old for the button. Use matRad 3.1 or later.');
end
window = matRadGUI();
kbp_ensure_optimizer();
options = struct(varargin{:});
setappdata(window.guiHandle, 'kbpHasPushed', false);
add_button(window, 'kbpPredict', 'Predict objectives', 2, @() open_panel(window, options));
add_button(window, 'kbpRecalculate', 'Collapsed-cone dose', 3, @() recalculate_dose(window));
add_button(window, 'kbpUndo', 'Undo', 4, @() undo_change(window));
enable_buttons(window, true);
end

function add_matrad_to_path()
home_names = {'HOME', 'USERPROFILE'};
root = getenv('MATRAD_ROOT');
if isempty(root)
    root = fullfile(getenv(home_names{1 + ispc()}), 'matRad');
end
if ~exist(fullfile(root, 'matRad_rc.m'), 'file')
    error('kbp:setup', 'matRad is not on the path, nor in %s. Go to its directory and run matRad_rc first.', root);
end
addpath(root);
matRad_rc(false);
end

function add_button(window, tag, label, row, action)
% Copy the style of matRad's Refresh button, and position the new button below it.
delete(findall(window.guiHandle, 'Tag', tag));
refresh_button = window.WorkflowWidget.handles.btnRefresh;
style = {'Units', 'BackgroundColor', 'ForegroundColor', 'FontName', 'FontSize', 'FontWeight'};
style = [style; get(refresh_button, style)];
uicontrol('Parent', window.WorkflowWidget.widgetHandle, style{:}, 'Tag', tag, 'String', label, ...
    'Position', get(refresh_button, 'Position') - [0, 0.2 * (row - 1), 0, 0], ...
    'Callback', @(~, ~) run_action(action, window, label), 'BusyAction', 'cancel');
end

function run_action(action, window, label)
enable_buttons(window, false);
drawnow();
try
    action();
catch exception
    fprintf(2, '%s\n', exception.message);
    errordlg(exception.message, label);
end
if ishandle(window.guiHandle)
    enable_buttons(window, true);
end
end

function enable_buttons(window, is_idle)
states = {'off', 'on'};
can_undo = is_idle && ~isempty(getappdata(window.guiHandle, 'kbpHistory'));
set(findall(window.guiHandle, 'Tag', 'kbpPredict'), 'Enable', states{1 + is_idle});
set(findall(window.guiHandle, 'Tag', 'kbpRecalculate'), 'Enable', states{1 + is_idle});
set(findall(window.guiHandle, 'Tag', 'kbpUndo'), 'Enable', states{1 + can_undo});
end

function open_panel(window, options)
before = read_workspace();
if ~all(isfield(before, {'ct', 'cst'}))
    error('kbp:input', 'Load a patient first: the workspace has no ct and cst.');
end
pln = [];
if isfield(before, 'pln')
    pln = before.pln;
end
request = struct('action', 'panel', 'options', options, 'has_pushed', getappdata(window.guiHandle, 'kbpHasPushed'));
pushed = exchange_case(before.ct, before.cst, pln, request);
if ~isempty(pushed)
    setappdata(window.guiHandle, 'kbpHasPushed', true);
    apply_change(window, before, pushed);
end
end

function recalculate_dose(window)
before = read_workspace();
if ~all(isfield(before, {'ct', 'cst', 'pln', 'resultGUI'}))
    error('kbp:input', 'Optimise or push a plan first: the workspace has no resultGUI.');
end
stf = [];
if isfield(before, 'stf')
    stf = before.stf;
end
after = before;
after.resultGUI = kbp_recalculate(before.ct, before.cst, before.pln, before.resultGUI, stf);
apply_change(window, before, after);
end

function apply_change(window, before, after)
history = getappdata(window.guiHandle, 'kbpHistory');
if ~is_current(history, before)
    history = {};
end
history{end + 1} = struct('before', before, 'cubeHU', {after.ct.cubeHU}, 'names', {after.cst(:, 2)});
setappdata(window.guiHandle, 'kbpHistory', history);
write_workspace(window, after);
if isfield(after, 'resultGUI')
    show_result(window, after.resultGUI);
end
end

function undo_change(window)
history = getappdata(window.guiHandle, 'kbpHistory');
if ~is_current(history, read_workspace())
    setappdata(window.guiHandle, 'kbpHistory', {});
    error('kbp:input', 'The workspace now holds another CT or other structures, so nothing was undone.');
end
setappdata(window.guiHandle, 'kbpHistory', history(1:end - 1));
write_workspace(window, history{end}.before);
end

function result = is_current(history, workspace)
% Return whether the last change was for the patient in the workspace.
result = ~isempty(history) && all(isfield(workspace, {'ct', 'cst'})) && isfield(workspace.ct, 'cubeHU') ...
    && isequaln(workspace.ct.cubeHU, history{end}.cubeHU) && isequal(workspace.cst(:, 2), history{end}.names);
end

function names = list_variable_names()
names = {'ct', 'cst', 'pln', 'stf', 'dij', 'resultGUI'};
end

function workspace = read_workspace()
workspace = struct();
for name = list_variable_names()
    if evalin('base', ['exist(''' name{1} ''', ''var'')'])
        workspace.(name{1}) = evalin('base', name{1});
    end
end
end

function close_dvh_windows()
% matRad does not update its DVH windows, so they would show the previous dose.
% Octave crashes if a legend's queued listener runs after its axes are deleted, so run the queue before each step.
windows = findall(0, 'Type', 'figure', 'Tag', 'figDVHStat');
for index = 1:numel(windows)
    handle = windows(index);
    set(handle, 'Visible', 'off');
    drawnow();
    pause(0.2);
    delete(findall(handle, 'Tag', 'legend'));
    drawnow();
    pause(0.2);
    delete(handle);
end
end

function write_workspace(window, workspace)
% Clear the variables that workspace lacks: beamlets and doses are valid only for their own objectives.
close_dvh_windows();
delete(findall(0, 'Type', 'figure', 'Tag', 'kbpNotice'));
visualization = window.VisualizationWidget;  % a handle; the property itself is read-only
visualization.dvhStatWidgetHandle = [];
for name = list_variable_names()
    if isfield(workspace, name{1})
        assignin('base', name{1}, workspace.(name{1}));
    else
        evalin('base', ['clear ' name{1}]);
    end
end
window.update();
end
