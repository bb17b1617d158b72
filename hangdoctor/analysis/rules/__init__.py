"""One rule a file. Those for faults take the wait-for graph, and what earlier rules have explained."""
