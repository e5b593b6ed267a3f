model_name_or_path: acme/base-3b
dataset_name: acme/chats
dataset_text_field: text
per_device_train_batch_size: 4
