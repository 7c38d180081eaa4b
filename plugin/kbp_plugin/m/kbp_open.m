function kbp_open()
% Show the file KBP_CASE in matRad's window until that is closed. The panel's push buttons run this.
crash_dumps_octave_core(false);
matRad_rc(false);
variables = load(getenv('KBP_CASE'));
for name = fieldnames(variables)'
    assignin('base', name{1}, variables.(name{1}));
end
window = kbp_button();
if isfield(variables, 'resultGUI')
    show_result(window, variables.resultGUI);
end
clear variables
drawnow();
unlink(getenv('KBP_CASE'));
waitfor(window.guiHandle);
end
