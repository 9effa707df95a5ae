"""The stage that fits several candidates, and blends those that inner validation retains."""
