"""Starting and stopping a cluster, or this machine's part in one."""
