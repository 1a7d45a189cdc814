name: none # plain torch, in the calling process
