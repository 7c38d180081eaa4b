% A planner's steps in matRad's window. Each printed line "click X Y" or "panel KEYS" is a command to the test.
1;

function send_command(varargin)
    printf(varargin{:});
    fflush(stdout);
end

function click_button(window, tag)
    delete(setdiff(findall(0, 'type', 'figure'), window.guiHandle));  % matRad's notices
    drawnow();
    pause(0.5);
    button = findall(window.guiHandle, 'Tag', tag);
    frame = getpixelposition(window.guiHandle);
    panel = getpixelposition(get(button, 'Parent'));
    box = getpixelposition(button);
    centre = frame(1:2) + panel(1:2) + box(1:2) + box(3:4) / 2;
    send_command('click %.0f %.0f\n', centre(1), get(0, 'ScreenSize')(4) - centre(2));
end

function call_button(window, tag)
    button = findall(window.guiHandle, 'Tag', tag);
    assert(get(button, 'Enable'), 'on');
    feval(get(button, 'Callback'), button, []);
end

function wait_until(condition)
    for i = 1:300
        pause(0.1);
        if evalin('base', condition)
            return
        end
    end
    error('Timed out waiting for: %s', condition);
end

function variables = read_workspace()
    variables = evalin('base', '{ct, cst, pln.propStf, pln.numOfFractions}');
end

source(getenv('STARTUP_FILE'));
load('case.mat');
pln.propOpt.runVMAT = 1;
mapping = {'mapping', struct('rectum', getenv('RECTUM'))};
options = [mapping, {'beamlet_mm', 25, 'grid_mm', 8}];
window = kbp_button(options{:});  % it finds matRad by itself
cst{1, 6} = {DoseObjectives.matRad_SquaredDeviation(800, 60)};
pln.multScen = matRad_multScen(ct, 'nomScen');
before = read_workspace();

click_button(window, 'kbpPredict');
send_command('panel ctrl+p ctrl+shift+m\n');
wait_until('exist(''resultGUI'', ''var'') && ~isempty(findall(0, ''Tag'', ''figDVHStat''))');
assert(window.ViewingWidget.SelectedDisplayOption, 'physicalDose');
assert(numel(findall(findall(0, 'Tag', 'panelDVH'), 'Type', 'line')) >= 5);
assert([pln.propOpt.runVMAT, pln.propDoseCalc.useGivenEqDensityCube], [0 1]);
seen.pushed = cst(:, 1:6);
seen.settings = pln.kbp.settings;
seen.shown = get(findall(window.OptimizationWidget.widgetHandle, 'Style', 'edit'), 'String');
ptv = cst{strcmp(cst(:, 2), 'PTV'), 4}{1};
seen.pushed_gy = resultGUI.physicalDose(ptv) * pln.numOfFractions;

% The window rewrites pln from its own fields, and must not shift anything on the way.
stf = matRad_generateStf(ct, cst, pln);
used_beams = {vertcat(stf.isoCenter), [stf.gantryAngle]};
pushed_result = resultGUI;
call_button(window, 'kbpRecalculate');
seen.cone_gy = resultGUI.physicalDose(ptv) * pln.numOfFractions;
call_button(window, 'kbpUndo');
assert(isequal(resultGUI, pushed_result));
seen.matrad_gy = matRad_calcDoseForward(ct, cst, stf, pln, resultGUI.w).physicalDose(ptv) * pln.numOfFractions;

call_button(window, 'kbpUndo');
after = read_workspace();
assert(class(after{2}{1, 6}{1}), 'DoseObjectives.matRad_SquaredDeviation');
[before{2}{1, 6}, after{2}{1, 6}] = deal(struct(before{2}{1, 6}{1}), struct(after{2}{1, 6}{1}));
assert(isequal(before, after) && ~exist('stf', 'var') && ~exist('resultGUI', 'var'));
assert(isempty(findall(0, 'Tag', 'figDVHStat')));

[result, seen.scripted, plan, info] = kbp_plan(ct, cst, pln, options{:});
assert(result.w, pushed_result.w, 1e-6);
assert(plan.propDoseCalc.useGivenEqDensityCube, 0);
assert(info.roles.rectum, getenv('RECTUM'));
[~, plan] = kbp_predictObjectives(ct, cst, pln, options{:});
assert({plan.propStf.isoCenter, plan.propStf.gantryAngles}, used_beams, 0.01);
save('-v7', 'seen.mat', '-struct', 'seen');
