"""The five algorithms and the decision, shared by the limiter and by replay."""
