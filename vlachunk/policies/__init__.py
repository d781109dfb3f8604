"""Every kind of policy, behind one table of families and `load_policy`."""
