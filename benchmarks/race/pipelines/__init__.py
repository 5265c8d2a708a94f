"""The race's workloads that start from files. They have their own contestants, trial and checks."""
