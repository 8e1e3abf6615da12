"""An ingress's side of monitoring: request records, their log lines and spans, and /metrics."""
