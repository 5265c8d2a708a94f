"""The ranks of one mix on a pool: the product's planner and window store, on the simulation's clock."""
