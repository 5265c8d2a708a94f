"""A cluster without processes: the product's own state machines, on a simulated clock and network."""
