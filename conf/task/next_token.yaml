_target_: app.tasks.next_token.NextToken # cross-entropy, weighted by tokens
