"""proteinkappa beside plain fastai. `make bench` runs these, and the figures page reports them."""
