"""What is around the optimizer: other ranks, wrappers and trainers, and which features can run among them."""
