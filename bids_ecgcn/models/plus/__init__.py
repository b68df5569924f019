"""ecgcn-plus, the default model: a graph convolutional network with a linear path.

1. `encoder` turns a scan into views x_v of its functional and effective connectivity. Each view
   gives a linear kernel K_v = X_v X_v' between people. No label is used.
2. `graph` joins people of one site and of like age. Ax is the mean of x over a person's neighbours.
3. The linear path is the model `multiview+ridge`. `ridge` regresses the outcome on all views, and
   weighs them by the marginal likelihood. `sparse` adds a score of a few connections, if
   validation within the training set supports it.
4. `network` trains a Chebyshev layer, ReLU(X W_0 + A X W_1 + b), on the linear path's errors.

       decision = linear path + hidden layer @ V,    score = link(decision)

With `--borrow`, `borrowing` first takes from the outcome what other cohorts' models predict of it.

`training` runs these steps on a `Split`, with the statistics of step 1 from its `basis` subjects.
That gives a `DualForm`, which scores the fold's held-out people from the kernels. `fitted` holds
the same model as weights on features, which can score anyone and be saved, and gives the gradients
of the sensitivity analysis. `typical` says when a new person is unlike those of training, and
`combination` adds up several cohorts' models. Scoring needs only numpy and pandas, so participant
jobs start quickly.
"""
