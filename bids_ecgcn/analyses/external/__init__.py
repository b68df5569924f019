"""`group --model`: test a saved model on a cohort that it was not trained on."""
