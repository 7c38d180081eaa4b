function axes = kbp_calc_dij(sampling)
% Calculate and store the dose influence. Return the axes of matRad's dose grid.
global kbp
pln = kbp.pln;
pln.propDoseCalc.enableDijSampling = sampling;
kbp.dij = matRad_calcDoseInfluence(kbp.ct, kbp.cst, kbp.stf, pln);
axes = {kbp.dij.doseGrid.x, kbp.dij.doseGrid.y, kbp.dij.doseGrid.z};
end
