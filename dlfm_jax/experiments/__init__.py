"""Sweeps, the papers' experiments and the scikit-learn estimator. Each module is imported on first use."""
