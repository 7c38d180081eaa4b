function kbp_clear_dij()
% Free the memory of the last dose influence.
global kbp
kbp.dij = [];
end
