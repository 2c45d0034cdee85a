"""The README's example: rank working correlations for the epilepsy trial."""

import gee_select as gs

data = gs.datasets.load_epilepsy()
formula = "seizures ~ period + treatment + baseline + age"
sel = gs.select_working_correlation(formula, "subject", data, time="period", family="poisson")
print(sel.table[["n_params", "SGPC", "PAC", "CIC", "QIC"]].round(2))
print(sel.best_results.marginal_means("treatment").contrast("ratio").round(2).to_string())
