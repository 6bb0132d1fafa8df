"""What is timed: the calls, their baselines and checks, and the matrix of inputs."""
