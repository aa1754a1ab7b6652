"""Running any learner: the compiled loop, a live Gymnasium environment, and `Run`."""
