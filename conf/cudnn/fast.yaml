name: fast # time the algorithms and take the fastest; bits may differ between runs
