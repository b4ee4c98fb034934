"""The benchmark, and the unattended GPU check that ends in it."""
