"""ecgcn-plus, the default model: multiple-kernel ridge regression with a population graph.

1. `encoder` turns a scan into views x_v (`connectivity.views`, and one of effective connectivity).
   Each view gives a linear kernel K_v = X_v X_v' between people. No label is used.
2. `ridge` fits y ~ sum_v X_v w_v + M b, where M codes each person's site and age. The kernels'
   weights come from the marginal likelihood. The population graph A is the projection on M, so
   the w_v are fitted to x - Ax: what sets a person apart from their neighbours.
3. `training` runs that on a `Split`, and calibrates the leave-one-out decisions into scores.
4. `fitted` holds the result as weights on features, scores anyone, and gives the gradients of
   the sensitivity analysis. `typical` says when a new person is unlike those of training.

`encoder`, `fitted` and `typical` need only numpy and pandas, so participant jobs can use them.
"""
