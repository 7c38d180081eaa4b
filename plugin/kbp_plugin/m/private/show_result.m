function show_result(window, resultGUI)
% Open matRad's DVH window on the new dose, and say if matRad would calculate another one.
viewer = window.ViewingWidget;
if ~strcmp(viewer.SelectedDisplayOption, 'physicalDose')
    viewer.SelectedDisplayOption = 'physicalDose';
    window.update();
end
button = window.VisualizationWidget.handles.btnDVH;
feval(get(button, 'Callback'), button, []);
% Octave ignores the size that matRad asks for. This position leaves the slice viewer uncovered.
set(findall(0, 'Type', 'figure', 'Tag', 'figDVHStat'), 'Units', 'normalized', 'Position', [0.01 0.08 0.42 0.62]);
drawnow();
if isfield(resultGUI, 'kbpNotice')
    fprintf('%s\n', resultGUI.kbpNotice);
    lines = regexprep(resultGUI.kbpNotice, '(.{1,80})(\s+|$)', sprintf('$1\n'));
    set(warndlg(strtrim(lines), 'The pushed dose'), 'Tag', 'kbpNotice');
end
end
