"""From the hooks on a model to the steps that observers see."""
