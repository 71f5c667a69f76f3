"""The parts of the trainer that every job sets up: model, data, rewards, settings and target."""
