"""An ingress's side of the cluster: asking the router, feeding targets, and failing over."""
