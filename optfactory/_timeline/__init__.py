"""What trains at each point of a run, and at which learning rate. Pure, and nothing here imports torch."""
