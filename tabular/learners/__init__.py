"""The learners, each with its own update, and what they work with: the agent and its memories."""
