"""Full-batch solvers: workers sum statistics where they would gradients."""
