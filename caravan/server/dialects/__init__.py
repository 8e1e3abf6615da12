"""The APIs that clients speak. Each turns its body into a `Job`, and updates into its reply."""
