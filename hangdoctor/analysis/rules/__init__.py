"""One kind of finding a file. Each takes the wait-for graph and what earlier rules have explained."""
