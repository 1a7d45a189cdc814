_target_: finetune.next_token
_partial_: true
