_target_: app.data.digits.Digits # 1,797 bundled images of [1, 8, 8]
on_device: true # keep the images on the GPU, unless workers load them
