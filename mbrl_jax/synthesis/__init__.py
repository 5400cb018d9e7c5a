"""Choose a learner from the plant alone, and tune one by gradient."""
