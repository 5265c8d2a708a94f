"""The soak: trainers and workers under random faults, with every byte checked."""
